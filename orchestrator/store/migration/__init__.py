"""The migration from store format 1. No other package depends on that format.

`upgrade` converts the store. Records that depend on a study's plugins, models or objectives are
converted when that study is next run, and `index` lists the affected runs. Readers of an unmigrated
store compute the same values in memory, and write nothing.
"""
