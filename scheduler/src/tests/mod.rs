mod allocations;
mod rig;
mod scenarios;
mod simulation;
