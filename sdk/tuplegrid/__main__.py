from tuplegrid_space.lean import import_nats_without_aiohttp


def main() -> None:
    import_nats_without_aiohttp()
    from tuplegrid import cli

    cli.main()


if __name__ == "__main__":
    main()
