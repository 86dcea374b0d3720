// Materializes the tasks and tiles of an implicit plan, with one thread per task and tile.
#include "cuda/tiles.cuh"

struct ExplicitPlanArgs {
  Plan plan;
  Task* tasks;  // the host removes the padding tasks and sorts the rest
  TileStart* tiles;
  i64 tile_start_count;
};

extern "C" __global__ void plan(const ExplicitPlanArgs args) {
  const i64 index = get_thread_index();
  if (index < args.plan.task_count) args.tasks[index] = compute_implicit_task(args.plan, index);
  if (index < args.tile_start_count) args.tiles[index] = find_tile(args.plan, index);
}
