#!/bin/sh
# usage: test/machine.sh PYTHON
# Assembles an aarch64 machine from Debian's packages, and runs the tests of a whole board on it.
set -eu
top=$PWD/build/machine

if [ ! -e "$top/ready" ]; then
    rm -rf "$top"
    mkdir -p "$top/apt/partial" "$top/root"
    apt="apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64"
    apt="$apt -oDir::State::Lists=$top/apt -oDir::Cache=$top/apt -oAPT::Sandbox::User=root"
    $apt update
    cd "$top/apt"
    $apt download linux-image-cloud-arm64
    kernel=$(dpkg-deb --field linux-image-cloud-arm64_*.deb Depends)
    $apt download "${kernel%% *}"
    dpkg-deb -x "${kernel%% *}"_*.deb "$top/kernel"
    rm ./*.deb
    $apt download busybox-static dropbear-bin libc6 libcrypt1 libtomcrypt1 libtommath1 libgmp10 \
        zlib1g libstdc++6 libgcc-s1
    for package in ./*.deb; do dpkg-deb -x "$package" "$top/root"; done
    rm -rf "$top/root/usr/share" "$top"/root/usr/lib/*/gconv
    find "$top/kernel" \( -name 'virtio*.ko' -o -name '*failover.ko' \) -exec cp {} "$top/root" \;
    cd - >/dev/null
    touch "$top/ready"
fi
exec "$1" -m pytest -q -s test/system/board/whole_machine.py
