# One boot of the test of power cuts: checks what earlier boots were told was durable, and then ends
# turns until the power goes. $1 is the program, and $2 is `last` for a boot that only checks.
# /lab/acknowledged has a line for each turn: its number, and the value in its memory and its file.
set -euo pipefail
shopt -s inherit_errexit
turnpoint=$1
export TURNPOINT_STATE_DIR=/state/turnpoint

ask() { "$turnpoint" exec box -- sh -c "echo '$1' >/request; cat /reply"; }
state() { ask 'read -r y </x; echo $x $y'; }
end_turn() {
    ask "x=$1; echo \$x >/x"
    local turn
    turn=$("$turnpoint" turn box --wait --json)
    [[ $turn =~ \"turn\":\ *([0-9]+) ]]
    echo "${BASH_REMATCH[1]} $1" >>/lab/acknowledged
}
fail() {
    echo "error: $*" >&2
    exit 1
}

mkdir -p /state
mount -t ext4 /dev/vdb /state
"$turnpoint" serve --pool-size 512M 2>/lab/daemon.log &
until "$turnpoint" status &>/dev/null; do
    kill -0 $! || fail "the daemon did not start: $(tail -n 3 /lab/daemon.log)"
    sleep 0.2
done

if [ ! -e /lab/acknowledged ]; then
    mkdir -p /run/root/bin
    cp /run/busybox /run/root/bin/
    for program in sh cat mkfifo; do ln -s busybox /run/root/bin/$program; done
    "$turnpoint" create box --rootfs /run/root
    "$turnpoint" exec box -- sh -c 'mkfifo /request /reply
        while read -r line </request; do eval "$line" >/reply; done >/dev/null 2>&1 &'
    end_turn 0
else
    "$turnpoint" restore box >/dev/null
    read -r _ last < <(tail -n 1 /lab/acknowledged)
    found=$(state)
    # The turn that was cut short may have become durable.
    [[ $found = "$last $last" || $found = "$((last + 1)) $((last + 1))" ]] ||
        fail "it came back with $found, after $last was acknowledged"
    "$turnpoint" fsck >/dev/null
    checked=$([ "$2" = last ] || cat /lab/checked)
    while read -r turn value <&3; do
        "$turnpoint" restore box --to "$turn" >/dev/null
        [ "$(state)" = "$value $value" ] || fail "turn $turn does not have $value"
    done 3< <(tail -n "+${checked:-1}" /lab/acknowledged)
fi
wc -l </lab/acknowledged >/lab/checked
[ "$2" != last ] || exit 0

read -r _ value < <(tail -n 1 /lab/acknowledged)
end_turn $((++value))
: >/lab/.armed
while :; do end_turn $((++value)); done
