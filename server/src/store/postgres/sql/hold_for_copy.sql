-- Begins the transaction in which a copy reads its source. Applications may still be publishing, and must wait.
BEGIN ISOLATION LEVEL REPEATABLE READ;
SET LOCAL search_path = tailwater;
SET LOCAL statement_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = 0;
LOCK outbox, streams, chunks, subscriptions IN EXCLUSIVE MODE
