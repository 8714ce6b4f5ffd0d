//! Puts the scout in a job. `docs/scout.md` says what it does there.

mod install;

pub use install::prepare;
