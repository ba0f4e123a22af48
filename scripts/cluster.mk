# make cluster           start a throwaway PostgreSQL and two workers, and run a fan-out on them

.PHONY: cluster

cluster: $(VENV)/installed-postgres
	@PATH="$$(cd $(VENV) && pwd)/bin:$$PATH" scripts/cluster
