//! `foreread run` does a job no harm, and a user's runs share one mount and one budget.

mod budget;
mod databases;
mod job;
mod lifetime;
mod sharing;
mod signals;
mod suspension;
mod takeover;
mod verdict;
mod view;
