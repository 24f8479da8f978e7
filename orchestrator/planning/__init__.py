"""Resolution of a study into its runs. Nothing here writes to the store."""
