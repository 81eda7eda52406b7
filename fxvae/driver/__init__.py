"""Takes a captured call through all stages of the compiler."""
