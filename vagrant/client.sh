#!/bin/sh
# curl, and a route to the VIPs that comes back with the interface.
set -eu
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -yq curl
printf '#!/bin/sh\nip route replace 198.51.100.0/24 via 203.0.113.254 2> /dev/null || true\n' > /etc/network/if-up.d/lab
chmod +x /etc/network/if-up.d/lab
/etc/network/if-up.d/lab
