"""One reservation of room for each claim, worked out from what is known of it.

`claims` keeps a record of each claim from the watches and from our answers to kube-scheduler.
`phases` turns a record into a reservation, and `writer` puts that in the ledger. `destinations`
and `handover` add facts to the records. `expansions`, `cache_copies` and `moves` reserve room that
belongs to no new claim.
"""
