#!/bin/sh
# usage: test/aarch64.sh PYTHON DIRECTORY
# Cross-builds the program with the tools that `make boards` has put into the directory, and runs the
# session tests on it under qemu-user.
set -eu
triple=aarch64-linux-gnu
build=$PWD/build/aarch64

make -s -j"$(nproc)" BUILD=build/aarch64 CC="$2/zig cc -target $triple.2.28" CPPFLAGS="-isystem $2/include" \
    LIBRARIES="$2/aarch64-gnu/others.a -lunwind -lm" build/aarch64/rpcstack

# --no-fork executes the program again, so the kernel must know the emulator. From Linux 6.7, it
# can be told so for one user namespace alone.
export RPCSTACK="$build/rpcstack" RPCSTACK_CROSS=$triple QEMU_LD_PREFIX=/usr/$triple
exec unshare -rm sh -ec '
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
    exec "$@"' sh "$1" -m pytest -q -n 2 test/system/session/test_session.py test/system/session/test_kernels.py \
    -k 'not installed and not metaschedule and not current_libm'
