"""Designs of simulator runs, their run stores, and the emulators that are fitted to them."""
