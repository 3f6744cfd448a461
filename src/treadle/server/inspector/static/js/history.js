// A thread's checkpoints as a tree. Each leaf is the tip of a branch.

export class History {
  /** `steps` are the timeline's entries, newest first. */
  constructor(steps = [], hasEarlier = false) {
    this.steps = steps;
    this.hasEarlier = hasEarlier;
    this.byId = new Map(steps.map((step) => [step.checkpoint_id, step]));
    const parents = new Set(steps.map((step) => step.parent_id));
    /** Oldest first, so the last is the branch that the thread is on. */
    this.tips = steps
      .map((step) => step.checkpoint_id)
      .filter((id) => !parents.has(id))
      .reverse();
  }

  get latest() {
    return this.tips.at(-1);
  }

  /** The steps that led to a checkpoint, oldest first. */
  lineage(id) {
    const steps = [];
    for (let step = this.byId.get(id); step; step = this.byId.get(step.parent_id)) steps.push(step);
    return steps.reverse();
  }
}
