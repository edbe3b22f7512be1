package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"os"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
)

var (
	tokenFile = flag.String("token", "", "for logins: the file of an OAuth token")
	authority = flag.String("ca", "", "for logins: use TLS, and trust the certificates in this file")
)

// logins has every client connect and log in at the same moment, and returns the seconds until the last is in.
func logins(ctx context.Context) float64 {
	token, err := os.ReadFile(*tokenFile)
	check(err)
	options := []kgo.Opt{
		kgo.SeedBrokers(*bootstrap), kgo.SASL(oauth.Auth{Token: string(token)}.AsMechanism()), kgo.DisableClientMetrics(),
	}
	if *authority != "" {
		certificates, err := os.ReadFile(*authority)
		check(err)
		config := &tls.Config{RootCAs: x509.NewCertPool(), CurvePreferences: []tls.CurveID{tls.X25519}}
		config.RootCAs.AppendCertsFromPEM(certificates)
		options = append(options, kgo.DialTLSConfig(config))
	}
	var done sync.WaitGroup
	start := make(chan struct{})
	for range *clients {
		client, err := kgo.NewClient(options...)
		check(err)
		done.Go(func() {
			<-start
			check(client.Ping(ctx))
		})
	}
	time.Sleep(*duration)
	started := time.Now()
	close(start)
	done.Wait()
	return time.Since(started).Seconds()
}
