//! Keeping the length of pathosd's AS paths. While a site has both programs, the shorter path takes
//! all of its traffic.

use toml_edit::Table;

use crate::import::draft::TableExt;

const KEY: &str = "as_path_prepend";

/// Which pathosd the file is from. The file itself does not tell.
#[derive(Clone, Copy)]
pub enum PathosdVersion {
    Current,
    /// An older one, which gave its BGP library a path that had our ASN already.
    AsnTwice,
}

/// How pathosd made its eBGP paths.
#[derive(Clone, Copy)]
pub(super) enum AsPath {
    /// Our ASN, and the prepends, as in felis.
    Prepended,
    /// The same, with at least one prepend.
    AtLeastTwice,
    /// Our ASN alone. With any iBGP neighbor, no neighbor gets a prepend.
    NeverPrepended,
}

impl AsPath {
    pub fn of(
        version: PathosdVersion,
        router: &Table,
        bgp: &mut Table,
        notes: &mut Vec<String>,
    ) -> Self {
        let own = router.text("asn").unwrap_or_default();
        let peers: Vec<_> = bgp
            .tables_mut("neighbors")
            .iter()
            .filter_map(|neighbor| neighbor.text("peer_asn"))
            .collect();
        if peers.contains(&own) {
            if peers.iter().any(|peer| *peer != own) {
                notes.push(
                    "with an iBGP neighbor, pathosd prepends for nobody. Healthy routes stay so; \
                     a pessimized one now has its prepends over eBGP"
                        .into(),
                );
            }
            return Self::NeverPrepended;
        }
        if peers.iter().chain([&own]).any(|asn| asn.contains("%{")) {
            notes.push(format!(
                "an ASN is a placeholder. If any neighbor is iBGP, pathosd prepends for nobody, \
                 so remove `announce.{KEY}`"
            ));
        }

        let (path, times, otherwise) = match version {
            PathosdVersion::Current => (Self::Prepended, "once", "twice, import with"),
            PathosdVersion::AsnTwice => (Self::AtLeastTwice, "twice", "once, import without"),
        };
        notes.push(format!(
            "this is for a pathosd whose healthy routes have your ASN {times}, unless they are \
             prepended. Look at one on the router, with `show bgp PREFIX` or `show route all PREFIX`. \
             If it has it {otherwise} --asn-twice, or one node will take all of the site's traffic"
        ));
        path
    }

    /// Makes a VIP's policy give the paths that it gave.
    pub fn keep(self, policy: &mut Table, notes: &mut Vec<String>) {
        match self {
            Self::Prepended => {}
            Self::AtLeastTwice => prepend_at_least_once(policy, notes),
            Self::NeverPrepended => {
                let announce = policy.child("announce");
                if announce.text(KEY).is_some_and(|count| count != "0") {
                    announce.spell_out(KEY, 0, "pathosd ignored this, having an iBGP neighbor");
                }
            }
        }
    }
}

fn prepend_at_least_once(policy: &mut Table, notes: &mut Vec<String>) {
    let mut given = |table, default| {
        policy
            .child(table)
            .text(KEY)
            .map_or(Ok(default), |text| text.parse::<u8>())
    };
    let (Ok(announce), Ok(lower)) = (given("announce", 0), given("lower_priority", 6)) else {
        notes.push(format!(
            "an `{KEY}` is not a plain number, and is kept. Where that of `announce` is 0, \
             make it 1 and take 1 from that of `lower_priority`"
        ));
        return;
    };
    if announce > 0 {
        return;
    }

    if lower == 1 {
        notes.push(
            "pathosd's pessimized path was no longer than its healthy one; now it is, by one"
                .into(),
        );
    }
    policy
        .child("announce")
        .spell_out(KEY, 1, "pathosd's healthy path has our ASN twice");
    let why = "with that one, as long as pathosd's";
    policy
        .child("lower_priority")
        .spell_out(KEY, i64::from(lower.max(2) - 1), why);
}
