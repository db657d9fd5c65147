#!/bin/sh
# An edge node: nginx, and felis from the package. $1 is the node's address.
set -eu
export DEBIAN_FRONTEND=noninteractive
[ -f /tmp/felis.deb ] || { echo "there is no package: run 'cargo xtask package' first" >&2; exit 1; }
if ! dpkg -s nginx-light bpftool > /dev/null 2>&1; then
    apt-get update -q
    apt-get install -yq nginx-light bpftool
fi
apt-get install -yq /tmp/felis.deb
hostname > /var/www/html/index.html

# The way back to the client.
mkdir -p /etc/network/if-up.d
printf '#!/bin/sh\nip route replace 203.0.113.0/24 via 192.0.2.254 2> /dev/null || true\n' > /etc/network/if-up.d/lab
chmod +x /etc/network/if-up.d/lab
/etc/network/if-up.d/lab

cat > /etc/felis/felis.toml <<CONFIG
schema = "v1"
router = { asn = 65001, router_id = "$1" }
bgp.neighbors = [{ name = "router", address = "192.0.2.254", peer_asn = 65000 }]

[[vips]]
name = "web"
prefix = "198.51.100.10/32"
manage_address = true
check = { type = "http", timeout = "900ms" }
policy = { fail_action = "withdraw" }
CONFIG
systemctl restart felis
