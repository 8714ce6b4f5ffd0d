//! `foreread freeze`.

#[derive(clap::Args)]
pub struct FreezeArgs {}

impl FreezeArgs {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        anyhow::bail!("this build cannot freeze a dataset yet")
    }
}
