//! What the report's words mean, for a reader who has only the page.

use clap::ValueEnum;

use crate::Policy;

/// The table's columns, and the words in the charts.
const TERMS: [(&str, &str); 9] = [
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
    ("set-up", "The opens before training starts, such as a scan of the labels"),
    ("locked on", "The moment at which foreread recognised the job's order, and could fetch ahead"),
];

/// Each word with its meaning, starting with the policies that were run.
pub fn entries(policies: &[Policy]) -> impl Iterator<Item = (&'static str, String)> {
    let explained =
        |policy: &Policy| Some((policy.name(), policy.to_possible_value()?.get_help()?.to_string()));
    policies.iter().filter_map(explained).chain(TERMS.map(|(word, meaning)| (word, meaning.into())))
}
