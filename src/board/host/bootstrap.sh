#!/bin/sh
# Installs the agent on a board and starts it. bootstrap.c is the other end of the dialogue.
# It needs only a POSIX shell and the tools of BusyBox or Toybox, and not even /dev/null.
#
# Each line for the host begins with the token in $0, and is one of:
#
#     machine ARCHITECTURE LINKER...   the host sends a line of agent names, and one with --work-dir
#     send NAME                        the host sends a line with a size, and that agent
#     unusable DIRECTORY
#     full DIRECTORY
#     failed STATUS DIRECTORY
#     start                            the agent now owns the standard streams
#
# login_command.c removes the comments and joins the other lines into one, which it passes in single
# quotes through the user's login shell. That may be csh or fish, so the code must have no single
# quote, backslash or exclamation mark, and each comment needs a line of its own.

send_line() {
    echo
    echo "$0 $*"
}

secure_directory() {
    [ -L "$directory" ] && return 1
    [ -O "$directory" ] && chmod 700 "$directory"
}

start_agent() {
    "$directory/$agent" --check "$agent" && send_line start && exec "$directory/$agent"
}

# Old releases of Toybox have no head -c.
read_bytes() {
    if [ "$(echo ab | head -c 1)" = a ]; then
        head -c "$1"
    else
        dd bs=1 count="$1"
    fi
}

# Input that cannot be written must still be consumed.
write_file() {
    cat >"$1" && return
    : "$(wc -c)"
    return 1
}

linkers=
[ -e /lib64/ld-linux-x86-64.so.2 ] && linkers="$linkers x86_64-gnu"
[ -e /lib/ld-linux-aarch64.so.1 ] && linkers="$linkers aarch64-gnu"
[ -e /lib/ld-linux-armhf.so.3 ] && linkers="$linkers armhf"
send_line machine "$(uname -m)$linkers"
read -r agents && IFS= read -r work_directory || exit

set -- "${HOME:+$HOME/.cache}" "${TMPDIR:-/tmp}" "$work_directory"
[ -d /data/local/tmp ] && set -- /data/local/tmp "$work_directory"
store=rpcstack-$(id -u)

for agent in $agents; do
    for parent in "$@"; do
        directory=$parent/$store
        [ -f "$directory/$agent" ] && secure_directory && start_agent
    done
done

for parent in "$@"; do
    [ -n "$parent" ] || continue
    directory=$parent/$store
    temporary=$directory/part-$0
    { mkdir -p "$directory" && secure_directory; } || {
        send_line unusable "$directory"
        continue
    }
    for agent in $agents; do
        send_line send "$agent"
        read -r size || exit
        read_bytes "$size" | write_file "$temporary" || {
            rm -f "$temporary"
            send_line full "$directory"
            break
        }
        chmod 700 "$temporary" && "$temporary" --check "$agent" &&
            mv -f "$temporary" "$directory/$agent" && start_agent
        status=$?
        rm -f "$temporary"
        send_line failed "$status" "$directory"
    done
done
exit 1
