#!/bin/sh
# Usage, in new user, network, mount, UTS and process namespaces: two_hosts.sh FOLDER COMMAND...
# Makes those the host "north", with a cable to a second one, "south", and runs COMMAND on the first.
# Each has its own /dev/shm and FOLDER/cache. FOLDER/ssh stands in for ssh.
set -eu
folder=$1
shift
mkdir -p "$folder/cache" "$folder/north" "$folder/south"
printf '127.0.0.1 localhost\n10.9.0.1 north\n10.9.0.2 south\n' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

unshare --net --mount --uts sleep infinity &
south=$!
while [ "$(cat /proc/$south/comm)" != sleep ]; do sleep 0.05; done
there="nsenter --target $south --net --mount --uts --wd=$PWD"
ip link add cable type veth peer name cable netns $south

set_up='hostname $1 && ip address add $2/24 dev cable && ip link set cable up && ip link set lo up &&
  mount -t sysfs none /sys && mount -t tmpfs none /dev/shm && mount --bind "$0/$1" "$0/cache"'
$there sh -c "$set_up" "$folder" south 10.9.0.2
sh -c "$set_up" "$folder" north 10.9.0.1

printf '#!/bin/sh\nwhile [ "$1" != south ]; do shift; done\nshift\nexec %s sh -c "$*"\n' "$there" >"$folder/ssh"
chmod +x "$folder/ssh"
exec "$@"
