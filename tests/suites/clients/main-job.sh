# Saves a server, crashes it and gets it back, with the `turnpoint` on PATH and the tree in $1.
set -eu
turnpoint doctor
turnpoint serve --pool-size 1G ${2:+--config "$2"} &
trap 'kill $!; wait; turnpoint purge --yes' EXIT
until turnpoint status; do kill -0 $!; sleep 0.1; done
turnpoint create box --rootfs "$1" --network
turnpoint exec box -d -- sh -c 'mkfifo /ask /answer; n=0; while read _ </ask; do n=$((n + 1)); echo $n >/answer; done'
ask() { turnpoint exec box -- sh -c 'until test -p /answer; do :; done; echo >/ask; cat /answer'; }
ask
turnpoint turn box --wait
ask
turnpoint kill box
turnpoint restore box
echo "the server says $(ask)"
