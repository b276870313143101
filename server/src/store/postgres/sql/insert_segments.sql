INSERT INTO tailwater.segments (stream_id, position, upto, oldest_at, newest_at, checksum, bounds, data)
SELECT unnest($1::bigint[]), unnest($2::bigint[]), unnest($3::bigint[]), unnest($4::bigint[]), unnest($5::bigint[]),
       unnest($6::bigint[]), unnest($7::bytea[]), unnest($8::bytea[])
