//! The `foreread` command.
#![allow(dead_code)]

mod config;
mod steer;

fn main() {}
