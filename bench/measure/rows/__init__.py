"""One function for each row of `bench/limits`."""
