package cuda

import "cmp"

// usualGraphs bounds the graphs that an executor keeps. Each takes memory from the driver, some megabytes for a large
// model, and drafts multiply the shapes.
const usualGraphs = 320

// A graph is the launches of a replayable step.
type graph struct {
	handle   handle
	lastUsed int // the number of the step
}

// graph returns the current step's graph, which may take the place of the least recently used. Ranks run the same steps,
// so they all capture in the same ones.
func (e *executor) graph() handle {
	g := e.graphs[e.step.shape]
	if g == nil {
		if len(e.graphs) >= cmp.Or(e.backend.mostGraphs, usualGraphs) {
			e.dropOldestGraph()
		}
		g = &graph{handle: e.stream.capture(e.launchAll)}
		e.graphs[e.step.shape] = g
		e.team.meet(e.stream)
	}
	g.lastUsed = e.submitted
	return g.handle
}

func (e *executor) dropOldestGraph() {
	var oldest shape
	for s, g := range e.graphs {
		if old := e.graphs[oldest]; old == nil || g.lastUsed < old.lastUsed {
			oldest = s
		}
	}
	// The driver frees a graph that is still running once it has ended.
	e.stream.check(e.backend.driver.destroyInstantiatedGraph.call(e.graphs[oldest].handle))
	delete(e.graphs, oldest)
}
