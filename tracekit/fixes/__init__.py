"""Chooses, prices and orders the fixes for one job. Their words are in `fix_catalogue/`.

`candidates.py` lists the fixes for each kind of memory. To price a fix is to predict the job's peak after it:
`pricing.py` does so for a culprit's own fix, and `by_settings.py` for changes of settings. `priced.py` has the results.
`for_failure.py` puts a failed job's fixes in order, priced or not, and `wont_help.py` adds the warnings beside them.
`for_message.py` covers a failure that only a log shows, and `for_host.py` a host whose RAM offload has filled.
"""
