package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	"golang.org/x/oauth2/clientcredentials"
)

func isSecuritySetting(name string) bool {
	return name == "security.protocol" || strings.HasPrefix(name, "ssl.") || strings.HasPrefix(name, "sasl.")
}

// franzSecurity translates the settings of TLS and SASL, which go by librdkafka's names.
func franzSecurity(settings map[string]any) ([]kgo.Opt, error) {
	text := func(name string) string {
		value, _ := settings[name].(string)
		return value
	}
	var options []kgo.Opt
	user, password := text("sasl.username"), text("sasl.password")
	switch text("sasl.mechanism") {
	case "PLAIN":
		options = append(options, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	case "OAUTHBEARER":
		credentials := clientcredentials.Config{
			ClientID:     text("sasl.oauthbearer.client.id"),
			ClientSecret: text("sasl.oauthbearer.client.secret"),
			TokenURL:     text("sasl.oauthbearer.token.endpoint.url"),
		}
		options = append(options, kgo.SASL(oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
			token, err := credentials.Token(ctx)
			if err != nil {
				return oauth.Auth{}, err
			}
			return oauth.Auth{Token: token.AccessToken}, nil
		})))
	case "SCRAM-SHA-256":
		options = append(options, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	case "SCRAM-SHA-512":
		options = append(options, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	}
	if text("ssl.ca.location") == "" {
		return options, nil
	}
	authorities, err := os.ReadFile(text("ssl.ca.location"))
	if err != nil {
		return nil, err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(authorities)
	if text("ssl.key.location") != "" {
		identity, err := tls.LoadX509KeyPair(text("ssl.certificate.location"), text("ssl.key.location"))
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{identity}
	}
	return append(options, kgo.DialTLSConfig(config)), nil
}
