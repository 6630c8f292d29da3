mod allocations;
mod fleets;
mod rig;
mod scenarios;
mod simulation;
mod targets;
mod tenants;
