-- Whether others of Tailwater's processes are connected, and whether there is anything that a copy would overwrite.
SELECT EXISTS (SELECT FROM pg_stat_activity
               WHERE datname = current_database() AND application_name = 'tailwater' AND pid <> pg_backend_pid()),
       EXISTS (SELECT FROM tailwater.streams) OR EXISTS (SELECT FROM tailwater.subscriptions)
           OR EXISTS (SELECT FROM tailwater.objects)
