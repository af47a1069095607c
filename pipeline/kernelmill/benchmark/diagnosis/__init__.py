"""Why a version that passed is not faster. A pure function of records, which imports no torch."""
