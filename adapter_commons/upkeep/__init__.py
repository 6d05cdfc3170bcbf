"""Backs a store up, restores it, and checks it. None of this needs torch."""
