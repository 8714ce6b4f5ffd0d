//! `foreread csi`.

#[derive(clap::Args)]
pub struct CsiArgs {}

impl CsiArgs {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("this build has no CSI plugin yet")
    }
}
