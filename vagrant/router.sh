#!/bin/sh
# BIRD, forwarding, and ECMP by port as well as by address.
set -eu
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -yq bird2
printf 'net.ipv4.ip_forward = 1\nnet.ipv4.fib_multipath_hash_policy = 3\nnet.ipv4.fib_multipath_hash_fields = 55\n' > /etc/sysctl.d/90-lab.conf
sysctl -p /etc/sysctl.d/90-lab.conf
install -m 644 /tmp/bird.conf /etc/bird/bird.conf
systemctl restart bird
