//! The real BGP and BFD sessions, joined to two model routers.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::Instant,
};

use felis::{
    config::{self, Config, Route},
    routing::{
        NeighborChange, bfd,
        bgp::{
            Action, Failure, LocalAddresses, Rib, SavedRib, SavedSessions, Session, SessionState,
            Side,
        },
    },
};
use ipnet::IpNet;

use crate::{
    router::{self, HeldRoute, Router},
    wire::handed_over,
};

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let file = "
        schema: v1
        router: { asn: 65001, router_id: 192.0.2.2 }
        vips: []
        bgp:
          neighbors:
            - { name: r0, address: 192.0.2.10, peer_asn: 65000, bfd: { enabled: true } }
            - { name: r1, address: 192.0.2.11, peer_asn: 65000 }";
    config::parse("felis.yaml", file).unwrap().config
});

const SIDE: Side = Side::Outgoing;

pub struct Link {
    name: &'static str,
    session: Session,
    router: Router,
    pub bytes_at_a_time: usize,
}

pub struct Routing {
    rib: Rib,
    pub links: [Link; 2],
    /// Our BFD session, and the first router's.
    bfd: [bfd::Session; 2],
    pub bfd_is_cut: bool,
}

fn new_session(number: usize, now: Instant) -> Session {
    let neighbor = CONFIG.bgp.neighbors[number].clone();
    Session::new(&CONFIG.router, &CONFIG.bgp, neighbor, number as u64, now)
}

impl Routing {
    pub fn new(now: Instant) -> Self {
        let neighbors = &CONFIG.bgp.neighbors;
        let links = [0, 1].map(|number| Link {
            name: &neighbors[number].name,
            session: new_session(number, now),
            router: Router::default(),
            bytes_at_a_time: 4096,
        });

        let bfd = [NonZeroU32::MIN, NonZeroU32::MAX]
            .map(|discriminator| bfd::Session::new(neighbors[0].bfd.unwrap(), discriminator));
        Self {
            rib: Rib::default(),
            links,
            bfd,
            bfd_is_cut: false,
        }
    }

    pub fn set_route(&mut self, prefix: IpNet, route: Option<Arc<Route>>) {
        self.rib.apply([(prefix, route)]);
    }

    pub fn reset(&mut self, router: usize, now: Instant) {
        self.links[router]
            .session
            .fail(SIDE, Failure::Lost(None), now);
    }

    /// Saves and restores the sessions. The routers are not told.
    pub fn take_over(&mut self, now: Instant) {
        let old = self.links.iter().map(|link| &link.session);
        let saved = handed_over(&SavedSessions::of(old, &self.rib));
        self.rib = handed_over(&SavedRib::of(&self.rib)).restore().unwrap();

        let mut sessions = BTreeMap::new();
        for (number, link) in self.links.iter().enumerate() {
            sessions.insert(link.name.into(), new_session(number, now));
        }
        let changes = NeighborChange::of_each(&CONFIG, &CONFIG, &BTreeMap::new());
        let closing = saved.restore(&mut sessions, &changes, &self.rib, now);
        assert!(closing.unwrap().is_empty());
        for link in &mut self.links {
            link.session = sessions.remove(link.name).unwrap();
        }

        let config = CONFIG.bgp.neighbors[0].bfd.unwrap();
        self.bfd[0] = handed_over(&bfd::SavedSession::of(&self.bfd[0])).restore(config);
    }

    pub fn mend(&mut self) {
        self.bfd_is_cut = false;
        for link in &mut self.links {
            link.bytes_at_a_time = 4096;
        }
    }

    pub fn is_established(&self) -> bool {
        self.links
            .iter()
            .all(|link| link.session.status().state == SessionState::Established)
    }

    pub fn exchange(&mut self, now: Instant) -> Result<(), String> {
        self.exchange_bfd(now);
        self.links
            .iter_mut()
            .try_for_each(|link| link.exchange(&self.rib, now))
    }

    pub fn ensure_routers_hold(&self, wanted: &BTreeMap<IpNet, Arc<Route>>) -> Result<(), String> {
        for Link { name, router, .. } in &self.links {
            let wanted = wanted.iter().filter(|(_, route)| route.is_for(name));
            let wanted = wanted.map(|(prefix, route)| {
                let held = HeldRoute {
                    origin: route.attributes.origin as u8,
                    path_length: route.attributes.prepend + 1,
                    med: route.attributes.med,
                    has_community: !route.attributes.communities.is_empty(),
                };
                (*prefix, held)
            });
            if router.table != wanted.collect() {
                return Err(format!(
                    "{name} does not hold what the engine wants: {:?}",
                    router.table
                ));
            }
        }
        Ok(())
    }

    fn exchange_bfd(&mut self, now: Instant) {
        for (from, to) in [(1, 0), (0, 1), (1, 0)] {
            let mut changes = Vec::new();
            while let Some(packet) = self.bfd[from].poll_transmit(now) {
                if !self.bfd_is_cut {
                    let packet = bfd::Packet::decode(&packet.encode()).unwrap();
                    changes.push(self.bfd[to].receive(&packet, now));
                }
            }
            changes.push(self.bfd[to].handle_timeout(now));

            let has_failed = changes
                .iter()
                .any(|change| matches!(change, Some(bfd::Change::Failed(_))));
            if to == 0 && has_failed {
                self.links[0].session.bfd_down(now);
            }
        }
    }
}

impl Link {
    fn exchange(&mut self, rib: &Rib, now: Instant) -> Result<(), String> {
        self.session.handle_timeout(now);
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Dial => self.connect(now),
                Action::Close(..) => self.router = Router::default(),
                _ => {}
            }
        }
        if self.router.connected {
            self.session.receive(SIDE, &router::keepalive(), now);
        }

        for _ in 0..4 {
            let waiting = self.session.transmit(SIDE, rib, now);
            let count = waiting.len().min(self.bytes_at_a_time);
            self.router.receive(&waiting[..count])?;
            self.session.written(SIDE, count, now);
        }
        Ok(())
    }

    fn connect(&mut self, now: Instant) {
        assert!(!self.router.connected, "a session was lost without a word");
        let addresses = LocalAddresses {
            local: CONFIG.router.id.into(),
            ipv4: Some(CONFIG.router.id),
            ipv4_is_configured: false,
            ipv6: Some([0x2001, 0xdb8, 0, 0, 0, 0, 0, 2].into()),
        };
        self.router.connected = self.session.connected(SIDE, addresses, now);
        self.session.receive(SIDE, &router::open(), now);
    }
}
