//! Wording that the sentences of `status` share.

pub fn files(count: u32) -> String {
    counted(count, "file")
}

/// "1,281,167 files".
pub fn counted(count: u32, noun: &str) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} {noun}{}", groups.join(","), if count == 1 { "" } else { "s" })
}
