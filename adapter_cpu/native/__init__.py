"""What every compiled loop is built from: addresses, threads, tiles and packed panels."""
