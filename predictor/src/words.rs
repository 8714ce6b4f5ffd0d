//! Wording that the sentences of `status` share.

/// "1,281,167 files".
pub fn files(count: u32) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} file{}", groups.join(","), if count == 1 { "" } else { "s" })
}
