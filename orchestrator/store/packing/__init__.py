"""Writing an archive from an allow-list of files and fields. `store.archive` reads one."""
