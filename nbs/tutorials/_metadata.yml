# Columns are as wide as their contents need, and not all alike.
tbl-colwidths: false
