"""The files that `leeway demo` hands to its user."""
