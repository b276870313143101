-- The heads at the paths in $1, each with the row of `run`, or one row with only that.
SELECT heads.*, run.* FROM tailwater.run LEFT JOIN (SELECT * FROM tailwater.heads WHERE path = ANY ($1)) AS heads ON true
