//! `--generate`: a dat.conf for this machine.

use std::collections::HashSet;
use std::path::Path;

use udapl::conf::{self, Conf, Entry, Origin, Version};

use crate::adapters::{self, Adapter, line, on_our_provider};
use crate::child::Launcher;
use crate::report::printable;

const SHIPPED: &[u8] = include_bytes!("../../../dat.conf");

/// Keeps the working entries of `present`, and adds the ports, transports and old names that it lacks.
pub fn dat_conf(present: Conf, launcher: &Launcher) -> String {
    let mut shipped = Conf::default();
    shipped.add(Path::new("dat.conf"), SHIPPED);
    shipped
        .entries
        .retain(|entry| entry.version == Version::DAT_1_2);
    let additions = conf::built_in(Version::DAT_2_0)
        .into_iter()
        .chain(shipped.entries);
    let additions = additions.map(|entry| Entry {
        origin: Origin::BuiltIn,
        ..on_our_provider(&entry, entry.version, launcher)
    });
    let entries: Vec<_> = present.entries.into_iter().chain(additions).collect();

    let mut adapters = adapters::probe_all(&entries, launcher);
    // A port that is down today keeps its entry; a present line that does not open loses it.
    adapters.retain(|adapter| adapter.opens() || adapter.entry.origin == Origin::BuiltIn);
    let mut seen = HashSet::new();
    adapters.retain(|adapter| seen.insert((adapter.entry.name.clone(), adapter.entry.version)));
    adapters.sort_by_key(|adapter| (!adapter.works(), rank(adapter)));

    let mut text = String::from("# Written by dat-info --generate. See dat.conf(5).\n");
    for adapter in &adapters {
        if !adapter.works() {
            let cause = adapter.cause.as_deref().unwrap_or("its port is down");
            text += &format!("# Did not work: {}.\n", printable(cause));
        }
        text += &line(&adapter.entry);
    }
    text
}

/// MPI libraries take the first entry that opens, so the fastest way to other hosts comes first.
fn rank(adapter: &Adapter) -> u8 {
    match adapter.transport() {
        None | Some("verbs") => 0,
        Some("shm") => 3,
        Some("tcp") => 2,
        Some(_) => 1,
    }
}
