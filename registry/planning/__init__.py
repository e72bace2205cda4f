"""From a query to a plan. These are pure functions, which touch neither weights nor services."""
