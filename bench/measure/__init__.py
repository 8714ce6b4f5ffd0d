"""Benchmarks of foreread beside the local disk, the bare NAS and rclone. See bench/README.md."""
