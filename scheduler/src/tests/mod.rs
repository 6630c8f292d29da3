mod allocations;
mod fleets;
mod rig;
mod scenarios;
mod silence;
mod simulation;
mod targets;
mod tenants;
