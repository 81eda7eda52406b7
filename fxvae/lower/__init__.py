"""From the plan for all ranks to the FX graph that one rank runs."""
