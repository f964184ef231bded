//! The names that open without a line in dat.conf.

use std::path::Path;

use super::{Entry, Origin, Version};
use crate::os::rdma;

/// A name, its `ia_params`, and whether a listing shows it or it is only another spelling.
struct Name(String, String, bool);

/// The names for a listing: the three transports, then the usual name of each port and netdev.
pub(super) fn listed(devices: &Path, version: Version) -> Vec<Entry> {
    let names = transports().chain(customary(devices));
    names
        .filter(|name| name.2)
        .map(|name| name.entry(version))
        .collect()
}

pub(super) fn find(devices: &Path, wanted: &str, version: Version) -> Option<Entry> {
    let mut names = transports().chain(std::iter::once(devices).flat_map(customary));
    names
        .find(|name| name.0 == wanted)
        .map(|name| name.entry(version))
}

impl Name {
    fn entry(self, version: Version) -> Entry {
        Entry::ours(self.0, self.1, version, Origin::BuiltIn)
    }
}

fn transports() -> impl Iterator<Item = Name> {
    ["auto", "shm", "tcp"]
        .into_iter()
        .map(|name| Name(name.into(), name.into(), true))
}

/// The names that the dat.conf of OFED and of the distributions gives to the devices that exist.
fn customary(devices: &Path) -> Vec<Name> {
    let mut names = Vec::new();
    let mut netdevs = Vec::new();
    for port in rdma::ports_in(devices) {
        let (device, number) = (&port.device, port.number);
        let params = format!("{device} {number}");
        names.push(Name(
            format!("ofa-v2-{device}-{number}"),
            params.clone(),
            true,
        ));
        let spellings = [
            format!("ofa-v2-{device}-{number}s"),
            format!("ofa-v2-{device}-{number}u"),
            format!("ofa-v2-{device}-{number}m"),
            format!("ofa-v2-scm-roe-{device}-{number}"),
            format!("OpenIB-{device}-{number}"),
        ];
        names.extend(spellings.map(|name| Name(name, params.clone(), false)));
        netdevs.extend(port.netdevs);
    }
    netdevs.sort_by_cached_key(|netdev| (!netdev.starts_with("ib"), netdev.clone()));
    netdevs.dedup();
    for (index, netdev) in netdevs.iter().enumerate() {
        let mut add = |name: String, listed| names.push(Name(name, format!("{netdev} 0"), listed));
        add(format!("ofa-v2-{netdev}"), true);
        add(format!("ofa-v2-cma-roe-{netdev}"), false);
        if index == 0 {
            add("OpenIB-cma".into(), true);
            for form in ["name", "ip", "netdev"] {
                add(format!("OpenIB-cma-{form}"), false);
            }
        } else {
            add(format!("OpenIB-cma-{index}"), false);
        }
    }
    names
}
