"""Gets a request its adapters: leases, admission, and loads into the workers."""
