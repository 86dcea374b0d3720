"""Operations that build or change a pattern, one a file."""
