-- Reading a stream from SQL. This follows the formats in server/src/model: bounds.rs, segment/index.rs and history.rs.

-- A row of `stream_at`.
CREATE TYPE tailwater.readable AS
    (id bigint, start bigint, start_tick bigint, tail bigint, history bytea, lineage bytea, content_type text);

-- The LEB128 numbers in a row's or a segment's `bounds`.
CREATE FUNCTION tailwater.numbers(bounds bytea) RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    bytes constant bytea := bounds || ''; -- decompressed once, and not for each byte
    numbers bigint[] := '{}';
    number bigint := 0;
    shift int := 0;
    byte int;
BEGIN
    FOR i IN 0..length(bytes) - 1 LOOP
        byte := get_byte(bytes, i);
        number := number | ((byte & 127)::bigint << shift);
        shift := shift + 7;
        IF byte < 128 THEN
            numbers := numbers || number;
            number := 0;
            shift := 0;
        END IF;
    END LOOP;
    RETURN numbers;
END $$;

-- The pieces that a segment's index lists, in order, each with its range of positions.
CREATE FUNCTION tailwater.pieces(index bigint[])
RETURNS TABLE (start bigint, upto bigint, tick bigint, committed_at bigint) LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    next int := 3;
    shape bigint;
BEGIN
    upto := index[1];
    tick := 0;
    committed_at := 0;
    WHILE next <= cardinality(index) LOOP
        shape := index[next];
        committed_at := committed_at + ((index[next + 1] >> 1) # -(index[next + 1] & 1));
        next := next + 2;
        IF shape & 1 = 1 THEN
            tick := tick + ((index[next] >> 1) # -(index[next] & 1));
            next := next + 1;
        END IF;
        next := next + (shape & 2); -- past the overhang
        FOR piece IN 1..shape >> 2 LOOP
            start := upto;
            upto := upto + (index[next] >> 1);
            next := next + 1;
            RETURN NEXT;
        END LOOP;
    END LOOP;
END $$;

-- The 8-byte number that begins after so many bytes.
CREATE FUNCTION tailwater.number_at(bytes bytea, skip int) RETURNS bigint LANGUAGE sql IMMUTABLE AS
$$ SELECT ('x' || pg_catalog.encode(pg_catalog.substr(bytes, skip + 1, 8), 'hex'))::bit(64)::bigint $$;

-- The offset of a place in a stream with this history.
CREATE FUNCTION tailwater.offset_of(history bytea, place bigint, tick bigint) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    entry int := length(history) - 17;
BEGIN
    -- A token that a restart began does not cover its own start.
    WHILE entry > 0 AND tailwater.number_at(history, entry) + get_byte(history, entry + 16) > place LOOP
        entry := entry - 17;
    END LOOP;
    RETURN lpad(place::text, 16, '0') || '_' || lpad(tick::text, 16, '0') || '_' || encode(substr(history, entry + 9, 8), 'hex');
END $$;

-- The stream whose rows hold the byte at `place`, and where its part ends: null if it is the stream itself.
CREATE FUNCTION tailwater.holder(head tailwater.readable, place bigint, OUT id bigint, OUT upto bigint)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR entry IN 0..coalesce(length(head.lineage), 0) - 1 BY 16 LOOP
        id := tailwater.number_at(head.lineage, entry);
        upto := tailwater.number_at(head.lineage, entry + 8);
        IF place < upto THEN
            RETURN;
        END IF;
    END LOOP;
    id := head.id;
    upto := NULL;
END $$;

-- The position that an offset names.
CREATE FUNCTION tailwater.position_of(head tailwater.readable, after text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    place bigint;
    sent bigint;
BEGIN
    IF after IS NULL OR after = '-1' THEN
        RETURN head.start;
    ELSIF after = 'now' THEN
        RETURN head.tail;
    ELSIF after COLLATE "C" !~ '^[0-9]{16}_[0-9]{16}_[0-9a-f]{16}$' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('tailwater: %L is not an offset', after);
    END IF;
    place := left(after, 16);
    sent := ('x' || right(after, 16))::bit(64)::bigint;
    IF place > head.tail OR NOT (
        EXISTS (SELECT FROM generate_series(0, length(head.history) - 17, 17) AS entry
                WHERE tailwater.number_at(head.history, entry + 8) = sent
                  AND place >= tailwater.number_at(head.history, entry)
                  AND (entry + 17 = length(head.history) OR place <= tailwater.number_at(head.history, entry + 17)))
        OR EXISTS (SELECT FROM unnest(head.id || ARRAY(SELECT tailwater.number_at(head.lineage, entry)
                                                       FROM generate_series(0, length(head.lineage) - 16, 16) AS entry
                                                       WHERE place <= tailwater.number_at(head.lineage, entry + 8))) AS sharing,
                               tailwater.old_token_end(sharing, sent) AS upto
                   WHERE place <= upto))
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'tailwater: the offset belongs to data that this stream does not hold: it was re-created or restored';
    ELSIF place < head.start THEN
        RAISE invalid_parameter_value USING MESSAGE = 'tailwater: the data at this offset has been trimmed',
            HINT = format('The stream now starts at %s.', tailwater.offset_of(head.history, head.start, head.start_tick));
    END IF;
    RETURN place;
END $$;

-- What the two public functions return. Without shards it sees one snapshot. With them, packing may move data under it.
CREATE FUNCTION tailwater.messages(stream text, after text, max_messages bigint, needs_json boolean)
RETURNS TABLE (message bytea, next_offset text, committed_at timestamptz) LANGUAGE plpgsql STABLE AS $$
DECLARE
    head tailwater.readable := (SELECT alive::tailwater.readable FROM tailwater.stream_at(stream) AS alive);
    is_json constant boolean := head.content_type COLLATE "C" ~* '^application/json\s*(;|$)';
    first bigint;
    place bigint;
    holder record;
    stored record;
    piece record;
    parts bytea[] := '{}'; -- of a message that earlier segments have begun
BEGIN
    IF head.id IS NULL THEN
        RAISE no_data_found USING MESSAGE = format('tailwater: there is no stream at %L', stream),
            HINT = 'A path is like orders/42, without /v1/stream/.';
    ELSIF needs_json AND NOT is_json THEN
        RAISE invalid_parameter_value USING MESSAGE = format('tailwater: the stream holds %s, not JSON', head.content_type),
            HINT = 'Use tailwater.read_bytes.';
    ELSIF max_messages < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'tailwater: max_messages is negative';
    END IF;

    first := tailwater.position_of(head, after);
    place := first;
    WHILE place < head.tail AND max_messages IS DISTINCT FROM 0 LOOP
        holder := tailwater.holder(head, place);
        -- A row is described as a segment of one.
        SELECT s.start AS position, s.upto, s.data,
               CASE WHEN s.tick IS NOT NULL
                    THEN ARRAY[s.start, s.messages, (cardinality(numbers) - 2) * 4 + 3, s.committed_at * 2, s.tick * 2]
               END || numbers AS index
        INTO stored FROM tailwater.stored_at(holder.id, place) AS s, tailwater.numbers(s.bounds) AS numbers;
        IF NOT FOUND THEN
            RAISE data_corrupted USING MESSAGE = format('tailwater: the data at position %s is missing', place),
                HINT = 'With shards, the stream may have been trimmed or deleted during this read. Try again.';
        ELSIF stored.data IS NULL THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = 'tailwater: this part of the stream has moved to the archive, which SQL cannot read',
                HINT = format('Read it over HTTP, or read on from %s.', tailwater.past_the_archive(head, place));
        END IF;

        FOR piece IN SELECT * FROM tailwater.pieces(stored.index) WHERE upto > place LOOP
            IF is_json AND piece.start < place AND cardinality(parts) = 0 THEN
                RAISE invalid_parameter_value USING MESSAGE = 'tailwater: the offset is inside a JSON message';
            END IF;
            piece.upto := least(piece.upto, holder.upto);
            message := substr(stored.data, (place - stored.position + 1)::int, (least(piece.upto, stored.upto) - place)::int);
            place := least(piece.upto, stored.upto);
            IF place < piece.upto THEN
                parts := parts || message;
                EXIT;
            ELSIF cardinality(parts) > 0 THEN
                message := (SELECT string_agg(part, '') FROM unnest(parts || message) AS part);
                parts := '{}';
            END IF;
            -- A JSON message is stored with a comma after it. A fork does not inherit its source's ticks.
            message := substr(message, 1, length(message) - is_json::int);
            next_offset := tailwater.offset_of(head.history, place, CASE WHEN holder.id = head.id THEN piece.tick ELSE 0 END);
            committed_at := timestamptz 'epoch' + piece.committed_at * interval '1 microsecond';
            RETURN NEXT;
            max_messages := max_messages - 1;
            EXIT WHEN max_messages = 0 OR place IN (stored.upto, holder.upto, head.tail);
        END LOOP;
    END LOOP;

    -- Afterwards, so that it also covers a restore during the read.
    FOR entry IN 0..coalesce(length(head.lineage), 0) - 1 BY 16 LOOP
        CONTINUE WHEN first >= tailwater.number_at(head.lineage, entry + 8);
        IF NOT (SELECT tailwater.knows_fork(tailwater.number_at(head.lineage, entry),
                                            tailwater.number_at(head.lineage || int8send(head.id), entry + 16))) THEN
            RAISE data_corrupted USING MESSAGE = 'tailwater: what this fork inherited was lost in the restore of a shard',
                HINT = 'If the fork is just being made or deleted, try again.';
        END IF;
    END LOOP;
END $$;

-- The first offset from `place` on after which nothing is archived. Data is archived oldest first, but a fork's own may go
-- before its source's.
CREATE FUNCTION tailwater.past_the_archive(head tailwater.readable, place bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    readable bigint := place;
    holder record;
BEGIN
    WHILE place < head.tail LOOP
        holder := tailwater.holder(head, place);
        place := coalesce(holder.upto, head.tail);
        readable := greatest(readable, (SELECT least(upto, place) FROM tailwater.archived_to(holder.id, place) AS upto));
    END LOOP;
    -- A message may reach from the last archived segment into later ones.
    readable := coalesce((SELECT piece.upto FROM tailwater.stored_at((tailwater.holder(head, readable)).id, readable) AS next,
                                                 tailwater.pieces(tailwater.numbers(next.bounds)) AS piece
                          WHERE next.start = readable AND next.tick IS NULL AND piece.start < readable AND piece.upto > readable),
                         readable);
    RETURN tailwater.offset_of(head.history, readable, 0);
END $$;

CREATE FUNCTION tailwater.read_bytes(path text, after text DEFAULT NULL, max_messages bigint DEFAULT NULL)
RETURNS TABLE (message bytea, next_offset text, committed_at timestamptz)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS
$$ SELECT * FROM tailwater.messages(path, after, max_messages, false) $$;

CREATE FUNCTION tailwater.read(path text, after text DEFAULT NULL, max_messages bigint DEFAULT NULL)
RETURNS TABLE (message json, next_offset text, committed_at timestamptz)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS
$$ SELECT convert_from(message, 'UTF8')::json, next_offset, committed_at FROM tailwater.messages(path, after, max_messages, true) $$;

REVOKE ALL ON FUNCTION tailwater.read, tailwater.read_bytes, tailwater.messages, tailwater.past_the_archive, tailwater.position_of,
    tailwater.holder, tailwater.offset_of, tailwater.number_at, tailwater.pieces, tailwater.numbers FROM PUBLIC;
