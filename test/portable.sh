#!/bin/sh
# usage: test/portable.sh DIRECTORY
# Builds the program with glibc 2.28, with musl and for 32 bits, with the tools that `make boards`
# has put into the directory. Each passes the C tests, and serves a session that runs a kernel.
set -eu
top=$1

for target in x86_64-linux-gnu.2.28 x86_64-linux-musl x86-linux-musl; do
    echo "== $target"
    build=build/portable/$target
    cc="$top/zig cc -target $target"
    if [ ! -f "$build/libcmocka.a" ]; then
        etc/cross-libraries "$top" "$build/libcmocka.a" $target
        $cc -O2 -w -c -I"$top/include" -I"$(echo "$top"/sources/cmocka-*/include)" -DHAVE_SIGNAL_H \
            -DHAVE_INTTYPES_H -DHAVE_STRINGS_H -o "$build/cmocka.o" "$top"/sources/cmocka-*/src/cmocka.c
        "$top/zig" ar rs "$build/libcmocka.a" "$build/cmocka.o"
    fi
    make -s -j"$(nproc)" BUILD="$build" CC="$cc" CFLAGS='-O1 -Werror' CPPFLAGS="-isystem $top/include" \
        LIBRARIES="-L$build -lcmocka -lunwind -ldl -lm" "$build/rpcstack" units
    for program in "$build"/test/unit/*; do "$program"; done
    "$build/rpcstack" run --port 0 --runtime builtin -- "$build/rpcstack" doctor
done
