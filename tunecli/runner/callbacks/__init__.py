"""Callbacks. They read the journal on background threads, so trials never wait for them."""
