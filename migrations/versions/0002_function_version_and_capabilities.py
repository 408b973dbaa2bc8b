"""A version for the SQL functions, and agents' capabilities."""

from alembic import op
from sqlalchemy import text

revision = "0002"
down_revision = "0001"

_STATEMENTS = """
CREATE TABLE function_version (digest TEXT NOT NULL, object_names TEXT[] NOT NULL);
ALTER TABLE job ADD required_capabilities TEXT[];
ALTER TABLE machine ADD capabilities TEXT[] DEFAULT '{}' NOT NULL;
"""
# The functions and types that were installed with schema 0001. Any other is an operator's.
_OBJECT_NAMES = """
    add_counters add_room admit_scheduler amount announce_replica band_of charge_quotas
    choose_ports chores_due claim commit_claims demand_of domain_of drain_machine draw_on
    end_abandoned end_reservations enforce_drains equip_scheduler_role estimate evict
    examine_claims expire_leases expire_reservations fall_back fallback fate_of_held has_counters
    held_after holds_of implied_amount introduce_gangs is_granted is_production job_columns
    jobs_exposed judge_claims link_dependencies list_victims lock_jobs lock_machines lock_quotas
    log_change may_evict may_run place_claims place_guests pooled_counters production_part
    prune_changes prune_records quota_key record_collisions record_estimates record_heartbeats
    record_reports record_shadow record_transactions recount_machines register_machines
    regroup_gangs release_held release_rested replace_tasks report reserve_room restart_delay
    retry_job revision_of roll_back_service room room_of sane satisfies scale_job seconds_ago
    set_quota set_team settle_jobs spec_before stop_guests stop_jobs stop_tasks store_quotas
    submission submit_jobs suffices take_turn tally_quotas tasks_allowed tend_guests unpack_claims
    unreserved unschedule update_service victim weigh_domains withdraw_machines write_placements
"""


def upgrade() -> None:
    op.execute(_STATEMENTS)
    insert = text("INSERT INTO function_version VALUES ('', :names)")
    op.execute(insert.bindparams(names=_OBJECT_NAMES.split()))
