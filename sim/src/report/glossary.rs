//! What the report's words mean, for a reader who has only the page.

use clap::ValueEnum;

use crate::{Policy, Run, table};

/// The table's columns, and the words in the charts.
const TERMS: [(&str, &str); 13] = [
    ("busy", "The share of the time that the accelerator works, and does not wait for data"),
    (
        "hits",
        "The share of opens that found the whole file in the cache. A miss had to fetch it from the NAS",
    ),
    ("late", "Opens of a file that was being fetched ahead, but had not yet arrived"),
    ("wasted", "Files that were fetched ahead, and evicted before the job read them"),
    ("NAS read", "The bytes that one node read from the NAS"),
    ("link", "The share of the NAS's bandwidth that all nodes used together"),
    ("SSD written", "The bytes that one node wrote to its cache disk"),
    ("shared", "The size of the cache that all nodes share, between their own caches and the NAS"),
    ("shared read", "The bytes that one node read from the shared cache"),
    ("NAS total", "The bytes that all nodes together read from the NAS"),
    ("NAS calls", "The lookups, opens, reads, checks and listings that all nodes together asked of the NAS"),
    ("set-up", "The opens before training starts, such as a scan of the labels"),
    ("locked on", "The moment at which foreread recognised the job's order, and could fetch ahead"),
];

/// Each word with its meaning, starting with the policies that were run.
pub fn entries(policies: &[Policy], runs: &[Run]) -> impl Iterator<Item = (&'static str, String)> {
    let explained =
        |policy: &Policy| Some((policy.name(), policy.to_possible_value()?.get_help()?.to_string()));
    let terms = TERMS.into_iter().filter(|(word, _)| table::shows(word, runs));
    policies.iter().filter_map(explained).chain(terms.map(|(word, meaning)| (word, meaning.into())))
}
